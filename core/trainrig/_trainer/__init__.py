"""One resumable fit, for any Trainer. It is given built objects, and knows nothing of configs."""
