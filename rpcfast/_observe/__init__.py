"""What RecordFunction rests on: observers, records, and the choice among overloads."""
