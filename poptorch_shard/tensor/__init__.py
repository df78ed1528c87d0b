"""`ShardTensor` and its operations. `poptorch_shard` exports the public names. In the order to read them:

| Subject                 | Files                                                                              |
| ----------------------- | ---------------------------------------------------------------------------------- |
| A block and its spec    | `redistribute` moves it; `ops` has arithmetic, products and sums, by cached plans  |
| The class               | `shard_tensor`, with `memory` for changes in place and `operands` for plain tensors|
| Ways in and out         | `scatter`, `from_local`, `interop`, `visualize`                                    |
| torch's other functions | `dispatch` is their table, which `rules/` fills                                    |
| What rules are made of  | `dims`, `blockwise`, `halos`, `autocast`                                           |
"""

from . import rules as rules
