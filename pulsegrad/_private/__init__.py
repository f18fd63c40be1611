"""Every use of another library's private names, each feature-detected and tested."""
