import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.types.Row;
import org.apache.flink.types.RowKind;
import org.apache.flink.util.CloseableIterator;

/** Runs the SQL statements on standard input, one a line, and prints the final rows of the last in order. */
public class FlinkQuery {
    public static void main(String[] arguments) throws Exception {
        Configuration settings = new Configuration();
        for (String address : List.of("rest.address", "rest.bind-address", "jobmanager.rpc.address",
                "jobmanager.bind-host", "taskmanager.host", "taskmanager.bind-host")) {
            settings.setString(address, "127.0.0.1");
        }
        TableEnvironment flink = TableEnvironment.create(settings);
        List<String> statements =
                new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8)).lines().toList();
        statements.subList(0, statements.size() - 1).forEach(flink::executeSql);

        Map<String, Integer> counts = new TreeMap<>();
        try (CloseableIterator<Row> changes = flink.executeSql(statements.get(statements.size() - 1)).collect()) {
            changes.forEachRemaining(row -> {
                boolean isAdded = row.getKind() == RowKind.INSERT || row.getKind() == RowKind.UPDATE_AFTER;
                counts.merge(row.toString().substring(row.getKind().shortString().length()), isAdded ? 1 : -1, Integer::sum);
            });
        }
        counts.forEach((row, count) -> Collections.nCopies(count, row).forEach(System.out::println));
        System.exit(0);
    }
}
