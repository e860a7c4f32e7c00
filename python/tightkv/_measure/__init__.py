"""What `tightkv eval` and `tightkv bench` measure. This is not a public interface."""
