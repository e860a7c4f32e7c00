import pytest

import public_surface


@pytest.mark.parametrize("surface", ["c", "commands", "llama_cpp", "python", "transformers"])
def test_the_public_surface_is_the_recorded_one(surface):
    public_surface.check(surface)
