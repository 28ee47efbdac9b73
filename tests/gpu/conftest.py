import pytest
import torch


@pytest.fixture
def uncompiled():
    """Compiling each small stage would take the whole time limit. The ViT covers the compiled path."""
    with torch.compiler.set_stance("force_eager"):
        yield
