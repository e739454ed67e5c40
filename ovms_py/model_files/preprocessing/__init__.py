"""What a model's files say about turning text and images into its tokens."""
