"""What a run tells people: progress lines, TensorBoard events, timelines and accounts."""
