"""Pictures of meshes, layouts and tensors, as text and as HTML."""
