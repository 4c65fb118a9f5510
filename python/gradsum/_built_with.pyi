# The build generates _built_with.py.
TORCH_RELEASE: str
