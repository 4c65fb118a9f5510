# The build writes the module.
TORCH_RELEASE: str
