-- For SQLite and PostgreSQL alike: postgres.rs translates the names of types.
-- Times are milliseconds since 1970. An ask is (job << 20) + the stage's position.
-- Columns named spec hold protocol buffers, and the others that are not plain values hold JSON.

CREATE TABLE host (
    epoch INTEGER NOT NULL,
    clock INTEGER NOT NULL,
    lineage TEXT NOT NULL,
    -- What --policy said at the last start.
    start_policy TEXT
) STRICT;
INSERT INTO host VALUES (0, 0, '[]', NULL);

-- One row. It is apart from the host's, which every commit rewrites.
CREATE TABLE queues (
    file TEXT NOT NULL,
    -- Queues that have left the file, and had jobs then.
    removed TEXT NOT NULL,
    -- What the configuration said at the last start.
    start_file TEXT NOT NULL
) STRICT;
INSERT INTO queues VALUES ('{}', '[]', '{}');

-- Equal environments are stored once, under the id of the job that came with them first.
CREATE TABLE environments (
    id INTEGER PRIMARY KEY,
    sha256 BLOB NOT NULL UNIQUE,
    data BLOB NOT NULL
) STRICT;

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    owner TEXT NOT NULL,
    groups TEXT NOT NULL,
    queue TEXT NOT NULL,
    priority INTEGER NOT NULL,
    deadline INTEGER,
    hard INTEGER NOT NULL,
    labels TEXT NOT NULL,
    -- The jobs that must succeed, end, and fail.
    parents TEXT NOT NULL,
    not_before INTEGER,
    held_by TEXT,
    -- It is cancelled if its client goes away.
    is_attended INTEGER NOT NULL,
    -- It means nothing once the job can neither run nor be retried.
    environment INTEGER NOT NULL,
    stages INTEGER NOT NULL,
    tasks INTEGER NOT NULL,
    key TEXT,
    submitted INTEGER NOT NULL,
    started INTEGER,
    ended INTEGER,
    verdict TEXT,
    reason TEXT
) STRICT;
CREATE INDEX live_jobs ON jobs (id) WHERE ended IS NULL;
CREATE INDEX begun_jobs ON jobs (id) WHERE ended IS NULL AND started IS NOT NULL;
CREATE INDEX unsuccessful_jobs ON jobs (ended) WHERE verdict IS NOT NULL;
CREATE UNIQUE INDEX job_keys ON jobs (owner, key) WHERE key IS NOT NULL;

CREATE TABLE stages (ask INTEGER PRIMARY KEY, spec BLOB NOT NULL) STRICT;

-- A stage's own variables, packed like an environment. They are erased along with that.
CREATE TABLE variables (ask INTEGER PRIMARY KEY, data BLOB NOT NULL) STRICT;

-- Apart from stages, so that each task's start and end rewrites a small row.
CREATE TABLE progress (
    ask INTEGER PRIMARY KEY,
    next_task INTEGER NOT NULL,
    running INTEGER NOT NULL,
    succeeded INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    cancelled INTEGER NOT NULL,
    run_millis INTEGER NOT NULL,
    released INTEGER,
    gang_reruns INTEGER NOT NULL,
    gang_retries_used INTEGER NOT NULL,
    gang_restarting INTEGER NOT NULL
) STRICT;

CREATE TABLE attempts (
    ask INTEGER NOT NULL,
    task INTEGER NOT NULL,
    number INTEGER NOT NULL,
    id INTEGER NOT NULL,
    retries_used INTEGER NOT NULL,
    node TEXT NOT NULL,
    gpus TEXT NOT NULL,
    started INTEGER NOT NULL,
    due INTEGER,
    is_copy INTEGER NOT NULL,
    stopping TEXT,
    ended INTEGER,
    outcome TEXT,
    exit TEXT,
    silent INTEGER NOT NULL DEFAULT 0,
    output_error TEXT,
    last_output BLOB,
    cpu_ms INTEGER,
    peak_memory_mib INTEGER,
    PRIMARY KEY (ask, task, number)
) STRICT, WITHOUT ROWID;

CREATE INDEX unsuccessful_attempts ON attempts (ask, task, number) WHERE outcome != 'succeeded';

CREATE TABLE requeued (
    ask INTEGER NOT NULL,
    task INTEGER NOT NULL,
    number INTEGER NOT NULL,
    retries_used INTEGER NOT NULL,
    not_before INTEGER NOT NULL,
    PRIMARY KEY (ask, task)
) STRICT, WITHOUT ROWID;

-- The slots of an ask with a hard deadline, as last planned: [node, start, GPUs] for each.
CREATE TABLE plans (ask INTEGER PRIMARY KEY, slots TEXT NOT NULL) STRICT;

-- The gang that each port was last given to, and which of its attempts that was.
CREATE TABLE ports (port INTEGER PRIMARY KEY, ask INTEGER NOT NULL, number INTEGER NOT NULL) STRICT;
CREATE INDEX ports_by_gang ON ports (ask, number);

-- These three are for live applications only. A wish says where a stage's containers are wanted.
CREATE TABLE masters (job INTEGER PRIMARY KEY, spec BLOB NOT NULL) STRICT;
CREATE TABLE wishes (ask INTEGER PRIMARY KEY, wish TEXT NOT NULL) STRICT;
CREATE TABLE containers (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    spec BLOB NOT NULL,
    met TEXT NOT NULL,
    is_known INTEGER NOT NULL,
    -- Once its master has started it.
    command BLOB
) STRICT;
CREATE INDEX containers_by_job ON containers (job);

CREATE TABLE files (
    id INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    sha256 BLOB NOT NULL,
    size INTEGER NOT NULL,
    stored INTEGER NOT NULL,
    is_whole INTEGER NOT NULL,
    touched INTEGER NOT NULL,
    UNIQUE (owner, sha256)
) STRICT;
CREATE TABLE file_parts (
    file INTEGER NOT NULL,
    position INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (file, position)
) STRICT;
CREATE TABLE job_files (job INTEGER NOT NULL, file INTEGER NOT NULL, PRIMARY KEY (job, file)) STRICT, WITHOUT ROWID;
CREATE INDEX jobs_by_file ON job_files (file);

CREATE TABLE nodes (
    name TEXT PRIMARY KEY,
    spec BLOB NOT NULL,
    incarnation TEXT NOT NULL,
    drain_note TEXT
) STRICT;

CREATE TABLE usage (
    since INTEGER NOT NULL,
    owner TEXT NOT NULL,
    queue TEXT NOT NULL,
    cpu_seconds REAL NOT NULL,
    memory_mib_seconds REAL NOT NULL,
    gpu_seconds REAL NOT NULL,
    PRIMARY KEY (since, owner, queue)
) STRICT, WITHOUT ROWID;

-- A ring of each user's latest runs.
CREATE TABLE runs (
    owner TEXT NOT NULL,
    slot INTEGER NOT NULL,
    number INTEGER NOT NULL,
    tasks INTEGER NOT NULL,
    cpu_millis INTEGER NOT NULL,
    gpu_millis INTEGER NOT NULL,
    time_limit INTEGER,
    took INTEGER NOT NULL,
    ended INTEGER NOT NULL,
    PRIMARY KEY (owner, slot)
) STRICT, WITHOUT ROWID;

-- The files of the policies in the lineage.
CREATE TABLE components (sha256 TEXT PRIMARY KEY, data BLOB NOT NULL) STRICT;

CREATE TABLE faults (
    id INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    policy TEXT NOT NULL,
    fault TEXT NOT NULL,
    fell_back_to TEXT NOT NULL
) STRICT;

-- One row, once a host has listened on the network. Both are in DER.
CREATE TABLE authority (id INTEGER PRIMARY KEY, certificate BLOB NOT NULL, key BLOB NOT NULL) STRICT;

CREATE TABLE tokens (
    sha256 BLOB PRIMARY KEY,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER
) STRICT;

CREATE TABLE audit (
    id INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL
) STRICT;
CREATE INDEX audit_by_time ON audit (at);

-- A job's name, owner and queue are not repeated here.
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    kind TEXT NOT NULL,
    job INTEGER,
    name TEXT,
    actor TEXT,
    detail TEXT
) STRICT;

-- Copies of the events that change the policy or the queues. They are kept for longer.
CREATE TABLE marks (
    id INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    kind TEXT NOT NULL,
    job INTEGER,
    name TEXT,
    actor TEXT,
    detail TEXT
) STRICT;

-- Means over buckets of each width. A bucket that is like the one before it has no row.
CREATE TABLE samples (
    width INTEGER NOT NULL,
    at INTEGER NOT NULL,
    spec BLOB NOT NULL,
    PRIMARY KEY (width, at)
) STRICT, WITHOUT ROWID;
