"""`memory.budget`: dropping saved tensors in the forward pass, and making them again in backward."""
