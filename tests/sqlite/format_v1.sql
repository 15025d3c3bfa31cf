PRAGMA application_id = 1264941388;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE claims (name_id TEXT, key_id TEXT, shard INTEGER, name TEXT, key TEXT, job_id TEXT, version INTEGER, claimed_at INTEGER, expires_at INTEGER, run INTEGER, forget_at INTEGER, PRIMARY KEY (name_id, key_id)) WITHOUT ROWID;
INSERT INTO "claims" VALUES('085863e9f0de23232abbb15b7d544b8e','402b7ebd2a2db562fee77770c0f0a2eb',20,'''unique''','(''k'',1)','''job''',4102531200102652,4102531200102652,0,0,NULL);
CREATE TABLE clock(
  now,
  monotonic,
  wall,
  checkpoint,
  last_token,
  file_id
);
INSERT INTO "clock" VALUES(4102531200119017,1000000000119019,4102531200119017,0,4102531200117923,5312876409123456789);
CREATE TABLE cursors (name_id TEXT, key_id TEXT, PRIMARY KEY (name_id)) WITHOUT ROWID;
CREATE TABLE keys (key_id TEXT, shard INTEGER, key TEXT, holders INTEGER, timed_holders INTEGER, waiters INTEGER, state TEXT, forget_at INTEGER, PRIMARY KEY (key_id)) WITHOUT ROWID;
INSERT INTO "keys" VALUES('1472da6c07348ab8ae105ccf4cbf9f7e',0,'(''refilled'',''k'')',0,0,0,'{"used":0,"last_place":1,"meters":{"r2838240000.0":{"began":4102531200.01497,"level":2,"rate":{"kind":"reservoir","n":5,"refill":9,"every":2838240000.0,"per_call":false}}}}',NULL);
INSERT INTO "keys" VALUES('398fe7e47c597aeefa2cfcd5683f3c49',14,'(''credit'',''k'')',0,0,0,'{"used":0,"last_place":1,"meters":{"r0.0":{"began":4102531200.012346,"level":7,"rate":{"kind":"reservoir","n":10,"refill":null,"every":null,"per_call":false}}}}',NULL);
INSERT INTO "keys" VALUES('43c398745482a34a7e0b37ea5cada9ac',11,'(''bucket'',''k'')',0,0,0,'{"used":0,"last_place":1,"meters":{"b2838240000.0":{"at":4102531200.016145,"drawn_under":{"kind":"bucket","n":1,"per":2838240000.0,"burst":6,"per_call":false},"lows":[[4102531200.016145,0.0]],"owed":3.0,"rate":{"kind":"bucket","n":1,"per":2838240000.0,"burst":6,"per_call":false}}}}',NULL);
INSERT INTO "keys" VALUES('6d9a7401ba4d8c4622df6bd0091a8f42',15,'(''window'',''k'')',0,0,0,'{"used":0,"last_place":80,"meters":{"w2838240000.0":{"rate":{"kind":"window","n":100,"per":2838240000.0,"per_call":false},"used":80,"log":[[4102531200.018514,1],[4102531200.019441,1],[4102531200.020361,1],[4102531200.021265,1],[4102531200.022151,1],[4102531200.023427,1],[4102531200.024334,1],[4102531200.025286,1],[4102531200.026126,1],[4102531200.027024,1],[4102531200.027843,1],[4102531200.029014,1],[4102531200.029913,1],[4102531200.030756,1],[4102531200.031573,1],[4102531200.032621,1],[4102531200.034288,1],[4102531200.035394,1],[4102531200.036472,1],[4102531200.037535,1],[4102531200.038382,1],[4102531200.039235,1],[4102531200.040133,1],[4102531200.04098,1],[4102531200.042466,1],[4102531200.044095,1],[4102531200.045272,1],[4102531200.046224,1],[4102531200.047291,1],[4102531200.048227,1],[4102531200.049104,1],[4102531200.049971,1],[4102531200.083483,1],[4102531200.084522,1],[4102531200.08542,1],[4102531200.086313,1],[4102531200.087325,1],[4102531200.088252,1],[4102531200.089152,1],[4102531200.090136,1],[4102531200.09115,1],[4102531200.09208,1],[4102531200.093033,1],[4102531200.093973,1],[4102531200.094921,1],[4102531200.095891,1],[4102531200.097,1],[4102531200.098203,1]],"gap":[4102531200.049971,4102531200.082525]}}}',6940771200098204);
INSERT INTO "keys" VALUES('73e145e540a8f3ceef17450e8bd8a6d4',8,'(''quota'',''k'')',0,0,0,'{"used":0,"last_place":1,"meters":{"r2685600.1072543012":{"end":4105119600,"rate":{"kind":"quota","n":7,"per":"month","tz":"Europe/Paris","per_call":false},"spent":3,"start":4102441200}}}',4105119600000000);
INSERT INTO "keys" VALUES('8df0d2fab0b8b509f29c20d63d19efe4',5,'(''lock'',''k'')',1,0,1,'{"used":1,"last_place":2}',NULL);
CREATE TABLE pages (key_id TEXT, rate_id TEXT, filed_under REAL, entries TEXT, PRIMARY KEY (key_id, rate_id, filed_under)) WITHOUT ROWID;
INSERT INTO "pages" VALUES('6d9a7401ba4d8c4622df6bd0091a8f42','w2838240000.0',4.10253120008252477636e+09,'[[4102531200.050936,1],[4102531200.051808,1],[4102531200.052752,1],[4102531200.053605,1],[4102531200.054501,1],[4102531200.055915,1],[4102531200.057154,1],[4102531200.058121,1],[4102531200.059012,1],[4102531200.059962,1],[4102531200.060912,1],[4102531200.062082,1],[4102531200.063004,1],[4102531200.063907,1],[4102531200.064837,1],[4102531200.065776,1],[4102531200.066699,1],[4102531200.067818,1],[4102531200.068791,1],[4102531200.06973,1],[4102531200.070957,1],[4102531200.071933,1],[4102531200.073001,1],[4102531200.074239,1],[4102531200.075357,1],[4102531200.076351,1],[4102531200.07746,1],[4102531200.078439,1],[4102531200.079438,1],[4102531200.080494,1],[4102531200.081517,1],[4102531200.082525,1]]');
CREATE TABLE sessions (shard INTEGER, session TEXT, owner TEXT, channel TEXT, expires_at INTEGER, is_abandoned INTEGER, batch INTEGER, answer TEXT, mail TEXT, PRIMARY KEY (shard, session)) WITHOUT ROWID;
INSERT INTO "sessions" VALUES(0,'L-92FUvZJbkU.0.1','host:1','keyedlock:U81ghu-loE84',4102531215015508,0,2,'','');
INSERT INTO "sessions" VALUES(5,'gGlVfRhX9D2z.5.6','host:1','keyedlock:drqTETUrVkfo',4102531200419017,0,2,',["blocked","2",0],["answer","3",1,[[4102531200117923,1,"host:1",1094,null]],false,0]','');
INSERT INTO "sessions" VALUES(8,'L-92FUvZJbkU.8.9','host:1','keyedlock:U81ghu-loE84',4102531215017941,0,2,'','');
INSERT INTO "sessions" VALUES(11,'L-92FUvZJbkU.11.12','host:1','keyedlock:U81ghu-loE84',4102531215016748,0,2,'','');
INSERT INTO "sessions" VALUES(14,'L-92FUvZJbkU.14.15','host:1','keyedlock:U81ghu-loE84',4102531215013958,0,2,'','');
INSERT INTO "sessions" VALUES(15,'L-92FUvZJbkU.15.16','host:1','keyedlock:U81ghu-loE84',4102531215098687,0,160,'','');
CREATE TABLE tickets (session TEXT, number TEXT, key_id TEXT, is_held INTEGER, rank REAL, place INTEGER, terms TEXT, token INTEGER, since INTEGER, PRIMARY KEY (session, number)) WITHOUT ROWID;
INSERT INTO "tickets" VALUES('gGlVfRhX9D2z.5.6','1','8df0d2fab0b8b509f29c20d63d19efe4',1,4.6116860184273879039e+18,1,'{"limits":{"slots":1,"rates":{},"max_hold":null}}',4102531200117923,4102531200117923);
INSERT INTO "tickets" VALUES('gGlVfRhX9D2z.5.6','2','8df0d2fab0b8b509f29c20d63d19efe4',0,0.0,2,'{"limits":{"slots":1,"rates":{},"max_hold":null}}',0,4102531200119017);
CREATE INDEX keys_by_forget_at ON keys (shard, forget_at) WHERE forget_at IS NOT NULL;
CREATE INDEX tickets_by_place ON tickets (key_id, is_held, rank, place);
CREATE INDEX claims_by_forget_at ON claims (shard, forget_at) WHERE forget_at IS NOT NULL;
COMMIT;
