BEGIN TRANSACTION;
CREATE TABLE degrade_incidents (
    id TEXT PRIMARY KEY, tool TEXT NOT NULL, state TEXT NOT NULL, holder TEXT, stamp TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL
,
            kind TEXT NOT NULL, error_type TEXT NOT NULL, reason TEXT NOT NULL, subject TEXT,
            last_at DOUBLE PRECISION NOT NULL,
            count INTEGER NOT NULL, told INTEGER NOT NULL, attempts INTEGER NOT NULL,
            quiet_until DOUBLE PRECISION NOT NULL, due_at DOUBLE PRECISION);
CREATE TABLE degrade_jobs (
    id TEXT PRIMARY KEY, tool TEXT NOT NULL, state TEXT NOT NULL, holder TEXT, stamp TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL
,
            due_at DOUBLE PRECISION, not_before DOUBLE PRECISION NOT NULL, give_up_at DOUBLE PRECISION NOT NULL,
            attempts INTEGER NOT NULL, arguments BYTEA NOT NULL, write_id TEXT, owner TEXT, origin TEXT NOT NULL,
            result BYTEA, error_type TEXT, notifications INTEGER NOT NULL,
            notice TEXT, age DOUBLE PRECISION, irreversible TEXT, subject TEXT);
INSERT INTO "degrade_jobs" VALUES('00eba7cea4fa2a3f05fff31476e95422','shop.open_ticket','pending',NULL,'7ff9c1195c62158074bb062847dd4be9',1.79891244711419081691e+09,1.79891244711432552339e+09,1.7989124481141908169e+09,1.79891244711419081691e+09,1.17989124471141910554e+10,0,X'82A56F72646572C40992A3616E79A36F2D31A3647565C40D92A0AA323032372D30332D3034','edfeea7757597a8f94ba4b0e982bfe89',NULL,'{"owner":null,"turn":null,"session":null,"turn_id":null}',NULL,'RateLimitError',0,NULL,NULL,NULL,NULL);
CREATE TABLE degrade_schema (version INTEGER NOT NULL);
INSERT INTO "degrade_schema" VALUES(1);
CREATE TABLE degrade_turns (
    id TEXT PRIMARY KEY, tool TEXT NOT NULL, state TEXT NOT NULL, holder TEXT, stamp TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL
,
            turn_id TEXT NOT NULL, lease_until DOUBLE PRECISION NOT NULL, barred TEXT NOT NULL, notices TEXT NOT NULL);
INSERT INTO "degrade_turns" VALUES('f4b34345fd24fa6f9fc1e702ea71b323','shop.answer','ended',NULL,'6d84235793dd08623456ff506387488b',1.79891244712288093563e+09,1.79891244713116645807e+09,'t',1.79891246712288093564e+09,'','[]');
CREATE TABLE degrade_writes (
    id TEXT PRIMARY KEY, tool TEXT NOT NULL, state TEXT NOT NULL, holder TEXT, stamp TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL
,
            key TEXT NOT NULL, owner TEXT, fingerprint TEXT NOT NULL, request_id TEXT NOT NULL,
            lease_until DOUBLE PRECISION NOT NULL, doubt BOOLEAN NOT NULL, ended_at DOUBLE PRECISION,
            ttl DOUBLE PRECISION, expires_at DOUBLE PRECISION, result BYTEA, error_type TEXT,
            turn TEXT, session TEXT, given BOOLEAN NOT NULL, job TEXT, via TEXT);
INSERT INTO "degrade_writes" VALUES('3e3f5ffa42fa51a52e95ffeede594d16','shop.pay','done',NULL,'56cb45ba23aff14fbd78a82f60e00f91',1.79891244709778237338e+09,1.79891244709970259661e+09,'(''north'', ''42'')','171901680cf98f8249bee745cf4e11b2','details=b0942639b867ee79','240ab938f17cd1bdd4e427d82d95cb3f',1.79891246709778237339e+09,0,1.79891244709944701199e+09,NULL,NULL,X'92A083A66E756D62657207A6616D6F756E74A4392E3930A26F6EAA323032372D30312D3032',NULL,NULL,NULL,0,NULL,NULL);
INSERT INTO "degrade_writes" VALUES('ae7f4be72e4981a86640e6d019e0086c','shop.refund','unknown',NULL,'f76d6176bc780a06abd8b54918e2f662',1.79891244710099196431e+09,1.79891244710158300403e+09,'''00000000-0000-0000-0000-000000000005''',NULL,'','16b3a3dea2904d8a00f6543d3fe8b81d',1.79891246710156750675e+09,1,1.79891244710156750674e+09,NULL,NULL,NULL,'TimeoutError',NULL,NULL,0,NULL,NULL);
INSERT INTO "degrade_writes" VALUES('edfeea7757597a8f94ba4b0e982bfe89','shop.open_ticket','queued',NULL,'025059d48af6e10ee82e814cf3fe11bc',1.79891244711267518996e+09,1.79891244711432552339e+09,'''o-1''',NULL,'due=ca58015362772a18','2ff3c2c11753a0bc75b3f1f33e2b7ea4',1.79891246711430215837e+09,0,NULL,NULL,NULL,NULL,'RateLimitError',NULL,NULL,0,'00eba7cea4fa2a3f05fff31476e95422',NULL);
INSERT INTO "degrade_writes" VALUES('449d4c8d1baf03279c28ca50a9044870','shop.send_sms','done',NULL,'98426b4642b7e2fffd9e910fcb614d51',1.79891244712512111663e+09,1.79891244712840843193e+09,'','143ca2786809bf5d53202ea1911f3c08','text=11968f00038b5edc','249d20e11c9d4537f6af5addd626f856',1.79891246712512111664e+09,0,1.79891244712834501261e+09,NULL,NULL,X'92A3616E79C0',NULL,'f4b34345fd24fa6f9fc1e702ea71b323','834c668325111087d680b36b3ee6901c',0,NULL,NULL);
CREATE INDEX degrade_writes_state ON degrade_writes (state, updated_at);
CREATE INDEX degrade_writes_turn ON degrade_writes (turn) WHERE turn IS NOT NULL;
CREATE INDEX degrade_writes_session ON degrade_writes (session, created_at) WHERE session IS NOT NULL;
CREATE INDEX degrade_writes_via ON degrade_writes (via) WHERE via IS NOT NULL;
CREATE INDEX degrade_jobs_state ON degrade_jobs (state, updated_at);
CREATE INDEX degrade_jobs_due ON degrade_jobs (tool, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX degrade_turns_state ON degrade_turns (state, updated_at);
CREATE INDEX degrade_incidents_state ON degrade_incidents (state, updated_at);
CREATE INDEX degrade_incidents_tool ON degrade_incidents (tool, created_at);
CREATE INDEX degrade_incidents_due ON degrade_incidents (tool, due_at) WHERE due_at IS NOT NULL;
COMMIT;
