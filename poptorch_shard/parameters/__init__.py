"""Split parameters, and all that a sharded model keeps about them. In the order to read them:

| Subject           | Files                                                                                           |
| ----------------- | ----------------------------------------------------------------------------------------------- |
| `SplitTensor`     | `holding`, `wrapper`, `operations`, `split`; `labels` and `boxes` for files; `quantised`        |
| A model's record  | `notes`, `record`; `device_copies` for an IPU's weights, `adapters` for peft's modules          |
| Changing a module | `edits`, `classes`, `shards`; `summing` for `sum_gradients`, `empty` for `to_empty`             |
| Training          | `state_dicts`, `agreement`, `optimizers`; `data_parallel` for torch's wrappers                  |
| `fully_shard`     | `fsdp`, `twice`, `units`, `fully_shard`                                                         |
"""
