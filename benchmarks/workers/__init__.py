"""The scripts that run on ranks. Each measures something, and returns it with `write_result`."""
