"""The measurements behind `tightkv bench`. Not a public interface."""
