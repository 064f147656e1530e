BEGIN TRANSACTION;
CREATE TABLE backlog(queued);
INSERT INTO "backlog" VALUES(1);
CREATE TABLE dependencies (
        submission INTEGER NOT NULL,
        needs INTEGER NOT NULL, verdict TEXT NOT NULL DEFAULT 'open', any_end INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (submission, needs)
    );
CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        submission INTEGER NOT NULL,
        position INTEGER NOT NULL,
        state TEXT NOT NULL,
        token TEXT,
        submitted REAL NOT NULL,
        ended REAL,
        result BLOB,
        command BLOB NOT NULL
    , blocked INTEGER NOT NULL DEFAULT 0, lane TEXT NOT NULL DEFAULT '', name TEXT NOT NULL DEFAULT '', item TEXT, failed_tries INTEGER NOT NULL DEFAULT 0);
INSERT INTO "jobs" VALUES(1,1,1,'failed',NULL,1.79876059313734269142e+09,1798708000.0,X'7B227374617465223A226661696C6564222C22656E646564223A313739383730383030302E302C22737461747573223A337D',X'66616C7365',0,'["57b20ade876e","trial","false",2,null]','trial',NULL,0);
INSERT INTO "jobs" VALUES(2,1,2,'queued',NULL,1.79876059313734269142e+09,NULL,NULL,X'74727565',0,'["57b20ade876e","trial","true",2,null]','trial',NULL,0);
CREATE TABLE places (name TEXT PRIMARY KEY, at_once INTEGER NOT NULL);
CREATE TABLE submissions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        directory BLOB NOT NULL,
        options BLOB NOT NULL,
        context BLOB NOT NULL
    , not_before REAL);
INSERT INTO "submissions" VALUES(1,X'2F737263',X'7B226E616D65223A22747269616C222C2263707573223A327D',X'7B22656E7669726F6E6D656E74223A225154307841413D3D222C22756D61736B223A31382C226E696365223A302C22616666696E697479223A5B305D2C227265736F7572636573223A7B7D2C226C696D697473223A5B5D2C227363686564756C696E67223A5B302C305D2C22696F5F7072696F72697479223A5B302C305D2C227265737472696374696F6E73223A6E756C6C7D',NULL);
CREATE INDEX jobs_by_submission ON jobs (submission, state);
CREATE INDEX jobs_in_order ON jobs (state, blocked, position);
CREATE INDEX jobs_by_lane ON jobs (state, blocked, lane, position);
CREATE INDEX jobs_by_name ON jobs (name, state);
CREATE INDEX dependencies_by_job ON dependencies (needs);
CREATE INDEX dependencies_by_verdict ON dependencies (submission, verdict, needs);
CREATE INDEX submissions_by_time ON submissions (not_before) WHERE not_before IS NOT NULL;
CREATE TRIGGER job_added AFTER INSERT ON jobs
        BEGIN UPDATE backlog SET queued = queued + (new.state = 'queued'); END;
CREATE TRIGGER job_changed AFTER UPDATE OF state ON jobs BEGIN
        UPDATE backlog SET queued = queued + (new.state = 'queued') - (old.state = 'queued');
    END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',2);
INSERT INTO "sqlite_sequence" VALUES('submissions',1);
COMMIT;
PRAGMA user_version = 2;
