"""Changes to the user's code, timed and checked on the tensors that the code really got."""
