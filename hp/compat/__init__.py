"""All that hp needs of torch beyond its public interface: private names, and patches."""
