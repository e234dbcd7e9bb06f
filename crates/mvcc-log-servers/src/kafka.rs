//! Apache's Kafka broker, and a consumer that reads only what is committed.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use mvcc_log_testkit::wait::{PATIENCE, eventually};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tempfile::TempDir;

use crate::free_port;

/// A JVM is slow to start on a busy machine.
const STARTING_TIME: Duration = Duration::from_secs(300);
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// Ends the broker when our end of its input closes, even that of a broker that is never dropped.
const KEEPER: &str =
    r#""$@" >>broker.log 2>&1 & read word; kill -9 $!; wait; [ "$word" = keep ] || rm -r "$PWD""#;

/// `java` with the jars of one profile of `xtask/java/pom.xml`.
pub fn java(profile: &str) -> Command {
    let jars = std::env::var_os("MVCC_LOG_JARS")
        .expect("`cargo xtask` fetches the jars and sets MVCC_LOG_JARS");
    let mut command = Command::new("java");
    command.args(["-Xmx640m", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]);
    // Tests are over before the better compiler pays off. A benchmark's broker is to run as it would in use.
    if std::env::var_os("MVCC_LOG_FULL_JIT").is_none() {
        command.arg("-XX:TieredStopAtLevel=1");
    }
    command.arg("-cp").arg(PathBuf::from(jars).join(profile).join("*"));
    command
}

pub struct Broker {
    pub folder: TempDir,
    pub port: u16,
    keeper: Option<Child>,
}

impl Broker {
    /// `prepare` may add files to the folder. It is given the broker's listeners, and returns more settings.
    pub fn start_with(prepare: impl FnOnce(&Path, &str) -> String) -> Self {
        let mut broker = Self::format(0, &[free_port()], prepare);
        broker.launch();
        broker.await_brokers(1);
        broker
    }

    pub fn cluster() -> Vec<Self> {
        let controllers = [(); 3].map(|()| free_port());
        let format = |id| Self::format(id, &controllers, |_, _| String::new());
        let mut brokers: Vec<_> = (0..3).map(format).collect();
        brokers.iter_mut().for_each(Self::launch);
        brokers.iter().for_each(|broker| broker.await_brokers(3));
        brokers
    }

    fn format(id: usize, controllers: &[u16], prepare: impl FnOnce(&Path, &str) -> String) -> Self {
        let (folder, port, count) = (tempfile::tempdir().unwrap(), free_port(), controllers.len());
        let voters =
            controllers.iter().enumerate().map(|(id, port)| format!("{id}@127.0.0.1:{port}"));
        let listeners =
            format!("PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{}", controllers[id]);
        let (voters, in_sync) = (voters.collect::<Vec<_>>().join(","), count.min(2));
        let settings = format!(
            "process.roles=broker,controller\nnode.id={id}\ncontroller.quorum.voters={voters}\nlisteners={listeners}\n\
             controller.listener.names=CONTROLLER\nlog.dirs=data\nnum.partitions=3\nmin.insync.replicas={in_sync}\n\
             offsets.topic.num.partitions=1\noffsets.topic.replication.factor={count}\n\
             transaction.state.log.num.partitions=1\ntransaction.state.log.replication.factor={count}\n\
             transaction.state.log.min.isr={in_sync}\nlog.cleaner.dedupe.buffer.size=8000000\n\
             log.index.size.max.bytes=400000\nnum.io.threads=2\nnum.network.threads=1\n\
             broker.session.timeout.ms=6000\nbroker.heartbeat.interval.ms=500\n{}\n",
            prepare(folder.path(), &listeners)
        );
        std::fs::write(folder.path().join("broker.properties"), settings).unwrap();
        let format = "kafka.tools.StorageTool format --cluster-id bXZjYy1sb2ctdGVzdHMtMQ --config broker.properties";
        let outcome =
            java("broker").args(format.split(' ')).current_dir(folder.path()).output().unwrap();
        assert!(outcome.status.success(), "{outcome:?}");
        Self { folder, port, keeper: None }
    }

    pub fn launch(&mut self) {
        let (java, mut keeper) = (java("broker"), Command::new("sh"));
        keeper
            .args(["-c", KEEPER, "sh", "java"])
            .args(java.get_args())
            .args(["kafka.Kafka", "broker.properties"]);
        keeper
            .current_dir(self.folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        self.keeper = Some(keeper.spawn().unwrap());
    }

    pub fn await_brokers(&self, count: usize) {
        let (start, consumer) = (Instant::now(), self.consumer("read_committed"));
        while !consumer
            .fetch_metadata(None, ANSWER_TIME)
            .is_ok_and(|all| all.brokers().len() == count)
        {
            let log = || std::fs::read_to_string(self.folder.path().join("broker.log")).unwrap();
            assert!(start.elapsed() < STARTING_TIME, "the broker has not started:\n{}", log());
            consumer.poll(Duration::from_millis(100));
        }
    }

    pub fn kill(&mut self) {
        if let Some(mut keeper) = self.keeper.take() {
            let _ = std::io::Write::write_all(&mut keeper.stdin.take().unwrap(), b"keep\n");
            let _ = keeper.wait();
        }
    }

    pub fn client(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", format!("127.0.0.1:{}", self.port));
        config.set("reconnect.backoff.max.ms", "500").set("socket.nagle.disable", "true");
        config
    }

    fn consumer(&self, isolation: &str) -> BaseConsumer {
        let mut config = self.client();
        config
            .set("group.id", "test")
            .set("enable.auto.commit", "false")
            .set("isolation.level", isolation);
        config.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10").create().unwrap()
    }

    pub fn with_admin<T>(
        &self,
        work: impl AsyncFnOnce(AdminClient<DefaultClientContext>) -> T,
    ) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(work(self.client().create().unwrap()))
    }

    pub fn create(&self, topic: &str, settings: &[(&str, &str)]) {
        let new = NewTopic::new(topic, -1, TopicReplication::Fixed(1));
        let new = settings.iter().fold(new, |new, (name, value)| new.set(name, value));
        let created =
            self.with_admin(async |admin| admin.create_topics([&new], &AdminOptions::new()).await);
        created.unwrap().pop().unwrap().unwrap();
        eventually("the topic", || !self.partitions(|name| name == topic).is_empty());
    }

    pub fn partitions(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<(String, i32)> {
        let all =
            self.client().create::<BaseConsumer>().unwrap().fetch_metadata(None, PATIENCE).unwrap();
        let topics = all.topics().iter().filter(|topic| is_wanted(topic.name()));
        topics
            .flat_map(|topic| {
                topic.partitions().iter().map(|part| (topic.name().into(), part.id()))
            })
            .collect()
    }

    /// All that is committed to these topics, in order within each partition. No transaction may stay open.
    pub fn records(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<OwnedMessage> {
        let (consumer, eager) =
            (self.consumer("read_committed"), self.consumer("read_uncommitted"));
        let mut list = TopicPartitionList::new();
        for (topic, id) in self.partitions(is_wanted) {
            let mut end = 0;
            eventually("the last commit to show", || {
                let ends = [&eager, &consumer]
                    .map(|reader| reader.fetch_watermarks(&topic, id, ANSWER_TIME));
                end = ends[1].as_ref().map_or(0, |&(_, end)| end);
                ends[0].is_ok() && ends[0] == ends[1]
            });
            if end > 0 {
                list.add_partition_offset(&topic, id, Offset::Offset(0)).unwrap();
            }
        }
        consumer.assign(&list).unwrap();
        let (mut records, mut left, mut since) = (Vec::new(), list.count(), Instant::now());
        while left > 0 {
            match consumer.poll(ANSWER_TIME) {
                Some(Ok(record)) => {
                    records.push(record.detach());
                    since = Instant::now();
                }
                Some(Err(KafkaError::PartitionEOF(_))) => left -= 1,
                other => assert!(since.elapsed() < PATIENCE, "{other:?}"),
            }
        }
        records
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.kill();
    }
}
