"""The private names of outside libraries, in one file for each. Only torch and einops are imported here at once."""
