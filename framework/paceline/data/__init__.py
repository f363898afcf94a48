"""Turns a data set, a DataLoader or a stream into the batches of one data shard."""
