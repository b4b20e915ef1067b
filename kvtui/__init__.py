"""Chat with a very long text through a KV cache on disk. The command line is the public interface."""
