"""An adapted linear layer, and what it holds for each adapter."""
