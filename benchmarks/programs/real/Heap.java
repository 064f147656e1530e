import java.util.HashMap;

/** Fills most of a JVM's heap, and then replaces its entries, which leaves garbage. */
public class Heap {
    public static void main(String[] arguments) throws InterruptedException {
        var entries = new HashMap<Integer, long[]>();
        for (int step = 0; step < 200_000; step++) {
            entries.put(step % 20_000, new long[1000]);
            if (step % 100 == 0) Thread.sleep(1);
        }
    }
}
