import io.debezium.transforms.ExtractNewRecordState;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaAndValue;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.sink.SinkRecord;

/** Passes lines of topic, key and value through a sink's converter and transform, and prints [topic, key, row]. */
public class Flatten {
    public static void main(String[] arguments) {
        JsonConverter withSchemas = converter(true);
        JsonConverter plain = converter(false);
        ExtractNewRecordState<SinkRecord> transform = new ExtractNewRecordState<>();
        transform.configure(Map.of());
        PrintStream out = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8)).lines().forEach(line -> {
            String[] parts = line.split("\t", -1);
            SchemaAndValue key = withSchemas.toConnectData(parts[0], bytes(parts[1]));
            SchemaAndValue value = withSchemas.toConnectData(parts[0], bytes(parts[2]));
            SinkRecord flat = transform.apply(
                    new SinkRecord(parts[0], 0, key.schema(), key.value(), value.schema(), value.value(), 0));
            if (flat != null) {
                out.printf("[\"%s\",%s,%s]%n", flat.topic(), json(plain, flat.keySchema(), flat.key()),
                        json(plain, flat.valueSchema(), flat.value()));
            }
        });
    }

    private static JsonConverter converter(boolean hasSchemas) {
        JsonConverter converter = new JsonConverter();
        converter.configure(Map.of("schemas.enable", hasSchemas), false);
        return converter;
    }

    private static byte[] bytes(String text) {
        return text.isEmpty() ? null : text.getBytes(StandardCharsets.UTF_8);
    }

    private static String json(JsonConverter converter, Schema schema, Object value) {
        return value == null ? "null" : new String(converter.fromConnectData("", schema, value), StandardCharsets.UTF_8);
    }
}
