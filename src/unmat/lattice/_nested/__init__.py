"""``HierarchicalQuantizer`` and ``nearest_point``: nested-lattice codes for any lattice, ratio and depth."""
