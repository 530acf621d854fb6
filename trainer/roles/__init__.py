"""What each kind of task does from start to end, and how it recovers."""
