"""The kubelet's gRPC interfaces. `make generate` derives the stubs from the .proto files."""
