"""The back ends' interface, and the helpers that all of them share."""
