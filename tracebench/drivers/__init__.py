"""The client-independent part of driving a client: the `Driver` interface, the run context, and instrumentation."""
