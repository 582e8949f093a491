"""What `kernels=native` does beyond putting single layers on a kernel."""
