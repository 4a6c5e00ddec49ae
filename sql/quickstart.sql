-- Makes 100,000 small embeddings, writes them to out/vectors/ by centroid, and reads them back.
--
--     datafusion-gpu-cli -f sql/quickstart.sql

CREATE TABLE vectors AS
SELECT
    id,
    CAST(id % 8 AS INT) AS centroid,
    CAST([sin(id), cos(id), sin(id * 0.1), cos(id * 0.1)] AS REAL[]) AS embedding
FROM range(100000) AS ids (id);

-- One directory and one file a centroid. Without the option, a second run would append.
COPY vectors TO 'out/vectors/'
STORED AS PARQUET
PARTITIONED BY (centroid)
OPTIONS ('gpu.write_mode' 'overwrite');

CREATE EXTERNAL TABLE written (id BIGINT, embedding REAL[], centroid INT)
STORED AS PARQUET
PARTITIONED BY (centroid)
LOCATION 'out/vectors/';

SELECT
    written.centroid,
    count(*) AS vectors,
    bool_and(written.embedding = vectors.embedding) AS identical
FROM written
JOIN vectors ON written.id = vectors.id
GROUP BY written.centroid
ORDER BY written.centroid;
