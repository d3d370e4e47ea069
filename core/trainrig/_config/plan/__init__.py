"""From a config's tree to a checked plan, with every slot resolved."""
