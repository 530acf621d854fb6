"""A Kafka topic as a table that grows. The core does not import this package."""
