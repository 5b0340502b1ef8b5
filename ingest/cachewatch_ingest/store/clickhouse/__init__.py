"""The ClickHouse engine: a server or cluster that several machines share, or in-process chdb."""
