# What the conformance suite needs to know to test examples/engines/mariadb.yaml.
engine: ../../examples/engines/mariadb.yaml
shard: {image: "mariadb:10.11"}
liveConfig: {max_connections: "77"}
write: |
  sql() { MYSQL_PWD=$password mariadb -N --default-character-set=utf8mb4 --host="$host" --user="$username" --database="$database" -e "$1"; }
  sql "INSERT INTO audit VALUES ('$writer', $key); SELECT @@hostname" && exit
  sql "CREATE TABLE IF NOT EXISTS audit (writer varchar(63), id bigint, PRIMARY KEY (writer, id))"
  exit 1
read: |
  MYSQL_PWD=$password mariadb -N --default-character-set=utf8mb4 --host="$host" --user="$username" --database="$database" \
    -e "SELECT id FROM audit WHERE writer = '$writer'"
