"""How close default fits come to the best model that an independent solver finds."""
