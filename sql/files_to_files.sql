-- Makes a file of small embeddings, writes it again by centroid, and counts what was written.
-- It has no table in memory, so it also runs on a cluster:
--
--     datafusion-gpu-ballista local --executors 3 -f sql/files_to_files.sql

COPY (
    SELECT id, CAST([sin(id), cos(id)] AS REAL[]) AS embedding
    FROM range(100000) AS ids (id)
) TO 'out/source.parquet';

COPY (SELECT id % 40 AS centroid, * FROM 'out/source.parquet') TO 'out/by_centroid/'
STORED AS PARQUET
PARTITIONED BY (centroid)
OPTIONS ('gpu.write_mode' 'overwrite');

SELECT count(*) AS vectors, count(DISTINCT centroid) AS centroids FROM 'out/by_centroid/';
