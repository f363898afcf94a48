"""`paceline init`: a script and a config to start from."""
