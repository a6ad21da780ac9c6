"""Row-sparse gradients."""
