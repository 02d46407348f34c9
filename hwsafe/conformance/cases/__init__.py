"""The tests. Each cites the clause that it holds a backend to."""
