"""Our own float32 kernels. csrc/ has the arithmetic; Python validates, packs and chooses."""
