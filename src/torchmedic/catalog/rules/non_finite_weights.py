"""A checkpoint holds NaN or infinite values.

One NaN in a weight usually spreads to every output. It comes from training that diverged, or from
a cast to float16 of a value beyond 65504. An infinity can be meant: in an attention mask, in a
quantisation observer that has seen no data, or in a trainer's best score so far.

Evidence: `torchmedic scan` counts each tensor's bit patterns.

Fix: go back to an earlier checkpoint, or cast to bfloat16, which has float32's range.
`scan --flush` leaves these values as they are.
"""
