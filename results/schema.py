"""The store's tables, as the steps that make each format from the one before.

A JSON_TEXT column is read and written as the value that its text spells. A reader takes older
formats as they are.
"""

APPLICATION_ID = int.from_bytes(b"tfrm")

STEPS = [
    f"""
CREATE TABLE facts (name TEXT PRIMARY KEY, value JSON_TEXT NOT NULL);
CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE studies (
    key TEXT PRIMARY KEY, dispatch TEXT NOT NULL, sizes JSON_TEXT NOT NULL, target TEXT NOT NULL,
    card TEXT NOT NULL, cache TEXT NOT NULL, weight REAL NOT NULL, program TEXT NOT NULL,
    choices JSON_TEXT NOT NULL, bytes REAL NOT NULL, flops REAL NOT NULL, unit TEXT NOT NULL
);
CREATE TABLE trials (
    trial INTEGER PRIMARY KEY, study TEXT NOT NULL REFERENCES studies, config JSON_TEXT NOT NULL,
    generator TEXT NOT NULL, baseline INTEGER NOT NULL, status TEXT NOT NULL, device TEXT NOT NULL,
    time_us REAL, message TEXT NOT NULL, stopped_early INTEGER NOT NULL,
    samples_us JSON_TEXT NOT NULL, kernel TEXT, resources JSON_TEXT NOT NULL,
    finished REAL NOT NULL, UNIQUE (study, config)
);
CREATE TABLE finals (
    study TEXT PRIMARY KEY REFERENCES studies, device TEXT NOT NULL, samples_us JSON_TEXT NOT NULL,
    trial INTEGER NOT NULL, time_us REAL NOT NULL, baseline_us REAL NOT NULL, speedup REAL NOT NULL,
    speedup_low REAL NOT NULL, speedup_high REAL NOT NULL, verdict TEXT NOT NULL
);
PRAGMA application_id = {APPLICATION_ID};
""",
    """
ALTER TABLE studies ADD launches INTEGER NOT NULL DEFAULT 1;
ALTER TABLE studies ADD replayed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE trials ADD metrics JSON_TEXT NOT NULL DEFAULT '{}';
ALTER TABLE trials ADD conditions JSON_TEXT NOT NULL DEFAULT '{}';
ALTER TABLE trials ADD busy_s REAL NOT NULL DEFAULT 0;
ALTER TABLE finals ADD conditions JSON_TEXT NOT NULL DEFAULT '{}';
CREATE INDEX standings ON trials (study, baseline, time_us);
CREATE TABLE events (
    time REAL NOT NULL, device TEXT NOT NULL, kind TEXT NOT NULL, message TEXT NOT NULL, value REAL
);
""",
    """
ALTER TABLE finals RENAME TO finals_2;
CREATE TABLE finals (
    study TEXT PRIMARY KEY REFERENCES studies, device TEXT NOT NULL, samples_us JSON_TEXT NOT NULL,
    trial INTEGER NOT NULL, time_us REAL NOT NULL, baseline_us REAL, speedup REAL, speedup_low REAL,
    speedup_high REAL, verdict TEXT NOT NULL, conditions JSON_TEXT NOT NULL,
    library JSON_TEXT NOT NULL
);
INSERT INTO finals SELECT *, '{}' FROM finals_2;
DROP TABLE finals_2;
""",
]
FORMAT = len(STEPS)
