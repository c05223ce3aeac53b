-- What only a shared store has. Hosts of different releases meet here, so it never changes.

CREATE TABLE format (number BIGINT NOT NULL);
INSERT INTO format VALUES (0);

-- The leader adds to the beat for as long as it lives.
CREATE TABLE lease (holder TEXT, address TEXT, beat BIGINT NOT NULL);
INSERT INTO lease VALUES (NULL, NULL, 0);

CREATE TABLE hosts (address TEXT PRIMARY KEY, seen TIMESTAMPTZ NOT NULL);
