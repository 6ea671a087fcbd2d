"""The gRPC servers that carry ext_proc streams: one on libnghttp2, and one on grpcio."""
