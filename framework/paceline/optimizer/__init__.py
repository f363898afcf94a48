"""Steps the script's own optimizer on one rank's shard of the parameters, on the device or on the host."""
