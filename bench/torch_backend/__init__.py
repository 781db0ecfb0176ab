"""The torch.distributed backend beside Gloo."""
