import java.sql.DriverManager;
import java.util.Arrays;
import java.util.Random;

/** Moves money with prepared statements and batches on one connection, and says `ok` after each transfer. */
class Jdbc {
  public static void main(String[] arguments) throws Exception {
    var url = "jdbc:postgresql://" + System.getenv("PGHOST") + "/app";
    var connection = DriverManager.getConnection(url, System.getenv("PGUSER"), System.getenv("PGPASSWORD"));
    connection.setAutoCommit(false);
    var add = connection.prepareStatement("UPDATE accounts SET balance = balance + ? WHERE tenant_id = ?");
    var note = connection.prepareStatement("INSERT INTO history (tenant_id) VALUES (?)", new String[] {"id"});
    var random = new Random();
    while (true) {
      int payee = random.nextInt(101, 201);
      for (var change : new int[][] {{-1, random.nextInt(1, 101)}, {1, payee}}) {
        add.setInt(1, change[0]);
        add.setInt(2, change[1]);
        add.addBatch();
      }
      note.setInt(1, payee);
      if (!Arrays.equals(add.executeBatch(), new int[] {1, 1}) || note.executeUpdate() != 1 || !note.getGeneratedKeys().next()) {
        throw new AssertionError("a row is missing");
      }
      connection.commit();
      System.out.println("ok");
      Thread.sleep(100);
    }
  }
}
