"""One public function per command. These modules only orchestrate the layers below them."""
