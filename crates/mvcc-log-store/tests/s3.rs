//! The S3 store against a real server, and against scripted answers for what that cannot be made to say.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use mvcc_log_reader::ReadAt;
use mvcc_log_store::{Bucket, Cloud, Listed, Location, LocationError, PATIENCE, Store};
use mvcc_log_testkit::s3::{KEY_ID, SECRET, Server, environment};
use mvcc_log_testkit::wait::eventually;

const MIB: usize = 1 << 20;

fn try_store(location: &str, port: u16, more: &[(&str, &str)]) -> Result<Bucket, LocationError> {
    let more = more.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    let Location::Bucket { bucket, prefix, .. } = Location::parse(Path::new(location))? else {
        panic!()
    };
    Bucket::new(Cloud::S3, &bucket, &prefix, environment(port).into_iter().chain(more))
}

fn store(location: &str, port: u16) -> Bucket {
    try_store(location, port, &[]).unwrap()
}

/// Bytes in which each four tell their place.
fn numbered(len: usize) -> Vec<u8> {
    (0u32..).flat_map(u32::to_le_bytes).take(len).collect()
}

fn read(object: &dyn ReadAt, offset: usize, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let count = object.read_fully_at(&mut bytes, offset as u64)?;
    bytes.truncate(count);
    Ok(bytes)
}

fn contents(store: &Bucket, name: &str) -> io::Result<Vec<u8>> {
    let object = store.open(name)?;
    read(&*object, 0, object.size()? as usize + 1)
}

fn names(store: &Bucket) -> Vec<String> {
    store.list().unwrap().into_iter().map(|object| object.name).collect()
}

/// Serves each connection to a new loopback port on a thread.
fn listen(serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) -> u16 {
    let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(client));
        }
    });
    port
}

/// One request, with its body.
fn request(client: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if client.read_line(&mut head)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    let len = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut request = head.into_bytes();
    client.take(len.unwrap_or(0)).read_to_end(&mut request)?;
    Ok(request)
}

/// Counts the requests to a server, and can lose an answer.
#[derive(Default)]
struct Proxy {
    requests: AtomicUsize,
    loses_next_answer: AtomicBool,
}

impl Proxy {
    fn before(server: &Server) -> (Arc<Self>, u16) {
        let (proxy, port) = (Arc::new(Self::default()), server.port());
        let shared = proxy.clone();
        let port = listen(move |client| {
            let mut server = TcpStream::connect(("127.0.0.1", port))?;
            let (mut answers, mut back) =
                (BufReader::new(server.try_clone()?), client.try_clone()?);
            let proxy = shared.clone();
            thread::spawn(move || {
                while let Ok(piece @ [_, ..]) = answers.fill_buf() {
                    let len = piece.len();
                    if proxy.loses_next_answer.swap(false, Ordering::SeqCst)
                        || back.write_all(piece).is_err()
                    {
                        break;
                    }
                    answers.consume(len);
                }
                back.shutdown(Shutdown::Both)
            });
            let mut client = BufReader::new(client);
            loop {
                let request = request(&mut client)?;
                shared.requests.fetch_add(1, Ordering::SeqCst);
                server.write_all(&request)?;
            }
        });
        (proxy, port)
    }

    fn take_count(&self) -> usize {
        self.requests.swap(0, Ordering::SeqCst)
    }
}

/// Gives these statuses and error codes in turn, and then the last again. Each body echoes the request, as S3's may.
fn scripted(answers: &'static [(u16, &str)]) -> u16 {
    let count = AtomicUsize::new(0);
    listen(move |mut client| {
        let request = request(&mut BufReader::new(&client))?;
        let (status, code) = answers[count.fetch_add(1, Ordering::SeqCst).min(answers.len() - 1)];
        let body =
            format!("<Error><Code>{code}</Code>{}</Error>", String::from_utf8_lossy(&request));
        let head = format!("etag: \"1\"\r\nconnection: close\r\ncontent-length: {}", body.len());
        write!(client, "HTTP/1.1 {status} X\r\n{head}\r\n\r\n{body}")
    })
}

#[test]
#[ignore = "needs SeaweedFS"]
fn objects_are_created_once_listed_read_and_deleted() {
    let server = Server::start();
    let at = |location| store(location, server.port());
    let app = at("S3://bucket/my app/é%41+/");
    assert_eq!(app.location(), Path::new("s3://bucket/my app/é%41+"));
    assert_eq!(app.list().unwrap(), []);
    for neighbour in ["s3://bucket", "s3://bucket/my app/é%41+2", "s3://bucket/my app/é%41+/below"]
    {
        at(neighbour).create("other", &numbered(1)).unwrap();
        assert_eq!(names(&at(neighbour)), ["other"]);
    }
    let sizes = [("a", 0), ("b", 5), ("c", 8 * MIB), ("d", 16 * MIB + 1)];
    for (name, len) in sizes.into_iter().rev() {
        app.create(name, &numbered(len)).unwrap();
        for rival in [vec![7; 3], vec![7; 8 * MIB + 1]] {
            assert_eq!(app.create(name, &rival).unwrap_err().kind(), ErrorKind::AlreadyExists);
        }
    }
    let listed = sizes.map(|(name, len)| Listed { name: name.into(), len: len as u64 });
    assert_eq!(app.list().unwrap(), listed);
    assert_eq!(app.list_after("b").unwrap(), listed[2..]);
    assert_eq!(["a", "b", "e"].map(|name| app.has(name).unwrap()), [true, true, false]);
    let unlisted = at("s3://bucket/my app/é%41+");
    for (name, len) in sizes {
        assert!(contents(&app, name).unwrap() == numbered(len), "{name}");
        assert!(contents(&unlisted, name).unwrap() == numbered(len), "{name}");
    }
    unlisted.delete(&["b", "never", "d"].map(String::from)).unwrap();
    for store in [&app, &unlisted] {
        assert_eq!(contents(store, "b").unwrap_err().kind(), ErrorKind::NotFound);
    }
    unlisted.create("d", &numbered(9)).unwrap();
    assert_eq!(contents(&app, "d").unwrap_err().kind(), ErrorKind::InvalidData);
    assert_eq!(names(&app), ["a", "c", "d"]);
}

/// Whether the object is now this writer's. A write that timed out may have happened, so then its bytes tell.
fn claims(store: &Bucket, name: &str, writer: u8) -> bool {
    let (mut is_ours, mut is_in_doubt) = (false, false);
    eventually("the server's answer", || {
        match store.create(name, &vec![writer]).map_err(|error| error.kind()) {
            Ok(()) => is_ours = true,
            Err(ErrorKind::AlreadyExists) => {
                is_ours = is_in_doubt && contents(store, name).unwrap() == [writer];
            }
            Err(ErrorKind::TimedOut) => {
                is_in_doubt = true;
                return false;
            }
            Err(other) => panic!("{other}"),
        }
        true
    });
    is_ours
}

#[test]
#[ignore = "needs SeaweedFS"]
fn one_of_several_rivals_wins_and_a_long_listing_is_whole() {
    let server = Server::start();
    let app = store("s3://bucket/app", server.port());
    let name = |index: usize| format!("{index:04}");
    // SeaweedFS lets a writer that meets a rival's lock sleep, longer each time. A third sleep outlasts our patience.
    for name in (0..3).map(name) {
        let (app, name) = (&app, &name);
        let wins = thread::scope(|scope| {
            let rivals = [0, 1, 2, 3].map(|rival| scope.spawn(move || claims(app, name, rival)));
            rivals.map(|rival| rival.join().unwrap())
        });
        let winners: Vec<u8> = (0..4).filter(|&rival| wins[usize::from(rival)]).collect();
        assert_eq!(contents(app, name).unwrap(), winners);
    }
    // A page of a listing has 1,000.
    assert!((3..1010).all(|index| claims(&app, &name(index), 0)));
    assert_eq!(names(&app), (0..1010).map(name).collect::<Vec<_>>());
}

fn contents_by_steps(object: &dyn ReadAt) -> Vec<u8> {
    let offsets = (0..object.size().unwrap() as usize).step_by(4096);
    offsets.flat_map(|offset| read(object, offset, 4096).unwrap()).collect()
}

#[test]
#[ignore = "needs SeaweedFS"]
fn reading_takes_few_requests() {
    let server = Server::start();
    let (proxy, port) = Proxy::before(&server);
    let app = store("s3://bucket/app", port);
    let bytes = numbered(20 * MIB);
    app.create("large", &bytes).unwrap();
    app.create("small", &numbered(MIB)).unwrap();
    let app = store("s3://bucket/app", port);
    app.list().unwrap();
    proxy.take_count();
    // A new reader may want only a few pages, so it reads ahead further only as it goes on.
    assert!(contents_by_steps(&*app.open("large").unwrap()) == bytes);
    let first_pass = proxy.take_count();
    assert!((5..=20).contains(&first_pass), "{first_pass}");
    let (small, large) = (app.open("small").unwrap(), app.open("large").unwrap());
    assert_eq!((small.size().unwrap(), proxy.take_count()), (MIB as u64, 0));
    for offset in [MIB - 8, 0, MIB / 2] {
        assert_eq!(read(&*small, offset, 8).unwrap(), bytes[offset..][..8]);
    }
    assert_eq!(proxy.take_count(), 1);
    for offset in (0..bytes.len()).step_by(100_000) {
        for offset in [bytes.len() - 8 - offset / 100, offset] {
            assert_eq!(read(&*large, offset, 8).unwrap(), bytes[offset..][..8]);
        }
    }
    assert_eq!(proxy.take_count(), 1 + 3);
}

#[test]
#[ignore = "needs SeaweedFS"]
fn trouble_with_a_real_server_has_its_kind() {
    let mut server = Server::start();
    let (proxy, port) = Proxy::before(&server);
    let app = store("s3://bucket/app", port);
    app.create("first", &numbered(4)).unwrap();
    proxy.loses_next_answer.store(true, Ordering::SeqCst);
    assert_eq!(app.create("lost", &numbered(9)).unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(contents(&app, "lost").unwrap(), numbered(9));

    let wrong = [("AWS_SECRET_ACCESS_KEY", "hunter2")];
    let stranger = try_store("s3://bucket/app", server.port(), &wrong).unwrap();
    let missing = store("s3://missing/app", server.port());
    for (store, kind, text) in [
        (&stranger, ErrorKind::PermissionDenied, "credentials"),
        (&missing, ErrorKind::InvalidInput, "the bucket does not exist"),
    ] {
        for error in [store.list().unwrap_err(), contents(store, "first").unwrap_err()] {
            assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
        }
    }

    let app = store("s3://bucket/app", server.port());
    server.stop();
    assert_eq!(app.list().unwrap_err().kind(), ErrorKind::ConnectionRefused);
    server.restart();
    eventually("the server to be back", || match contents(&app, "lost") {
        Ok(bytes) => bytes == numbered(9),
        Err(error)
            if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::ConnectionRefused) =>
        {
            false
        }
        Err(error) => panic!("{error:?}"),
    });
}

#[test]
fn a_refusal_has_its_kind_and_shows_no_secret() {
    let refusals: [(&[_], _, _); 8] = [
        (&[(403, "InvalidObjectState")], ErrorKind::PermissionDenied, "cold storage"),
        (&[(403, "RequestTimeTooSkewed")], ErrorKind::PermissionDenied, "clock is wrong"),
        (&[(403, "SignatureDoesNotMatch")], ErrorKind::PermissionDenied, "SignatureDoesNotMatch"),
        (&[(400, "ExpiredToken")], ErrorKind::PermissionDenied, "ExpiredToken"),
        (&[(301, "PermanentRedirect")], ErrorKind::InvalidInput, "AWS_REGION"),
        (&[(404, "")], ErrorKind::Other, "404"),
        (&[(501, "NotImplemented")], ErrorKind::Unsupported, "conditional writes"),
        (&[(503, "SlowDown")], ErrorKind::TimedOut, "SlowDown"),
    ];
    for (answers, kind, text) in refusals {
        let token = [("AWS_SESSION_TOKEN", "hunter2")];
        let store = try_store("s3://bucket/app", scripted(answers), &token).unwrap();
        let error = store.create("name", &numbered(1)).unwrap_err();
        let said = format!("{error} {error:?} {store:?}");
        assert!(error.kind() == kind && said.contains(text), "{said}");
        assert!(![KEY_ID, SECRET, "hunter2"].iter().any(|secret| said.contains(secret)), "{said}");
    }
}

#[test]
fn passing_trouble_and_an_undecided_rival_are_waited_out() {
    let port = scripted(&[(500, "InternalError"), (409, "ConditionalRequestConflict"), (200, "")]);
    store("s3://bucket/app", port).create("name", &numbered(1)).unwrap();
}

#[test]
fn a_patient_store_outlasts_throttling_until_it_is_told_to_stop() {
    const THROTTLED: [(u16, &str); 10] = {
        let mut answers = [(503, "SlowDown"); 10];
        answers[9] = (200, "");
        answers
    };
    let patient = || store("s3://bucket/app", scripted(&THROTTLED)).with_patience(PATIENCE);
    patient().create("name", &numbered(1)).unwrap();
    let stopped = patient();
    stopped.stop_waiting_at(&Arc::new(AtomicBool::new(true)));
    assert_eq!(stopped.create("name", &numbered(1)).unwrap_err().kind(), ErrorKind::TimedOut);
}

/// The request of one write, with these variables and the endpoint alone.
fn write_with(variables: &[(&str, &str)]) -> Result<String, String> {
    let (sender, requests) = std::sync::mpsc::channel();
    let port = listen(move |mut client| {
        drop(sender.send(request(&mut BufReader::new(&client))?));
        client.write_all(b"HTTP/1.1 200 OK\r\netag: \"1\"\r\ncontent-length: 0\r\n\r\n")
    });
    let endpoint = format!("http://127.0.0.1:{port}");
    let fixed = [("AWS_ENDPOINT_URL", &*endpoint), ("AWS_EC2_METADATA_DISABLED", "true")];
    let variables =
        fixed.iter().chain(variables).map(|&(name, value)| (name.to_owned(), value.to_owned()));
    let store =
        Bucket::new(Cloud::S3, "bucket", "app", variables).map_err(|error| error.to_string())?;
    store.create("name", &b"text".to_vec()).unwrap();
    Ok(String::from_utf8(requests.recv().unwrap()).unwrap())
}

#[test]
fn a_write_has_a_checksum_and_a_profiles_keys_and_region() {
    let home = tempfile::tempdir().unwrap();
    std::fs::create_dir(home.path().join(".aws")).unwrap();
    let config = "\u{feff}[default]\r\nregion = one\r\n[profile work]\r\nregion=two\r\ns3 =\r\n  max_bandwidth = 1\r\n[profile sso]\r\nsso_session = x";
    let credentials = "# keys\n[default]\naws_access_key_id = FIRST\naws_secret_access_key = hunter2\n\n[work]\naws_access_key_id=SECOND\naws_secret_access_key=hunter2";
    std::fs::write(home.path().join(".aws/config"), config).unwrap();
    std::fs::write(home.path().join(".aws/credentials"), credentials).unwrap();
    let home = ("HOME", home.path().to_str().unwrap());
    let own_keys = [home, ("AWS_ACCESS_KEY_ID", "THIRD"), ("AWS_SECRET_ACCESS_KEY", "x")];
    for (variables, key, region) in [
        (&[home][..], "FIRST", "one"),
        (&[home, ("AWS_PROFILE", "work")], "SECOND", "two"),
        (&own_keys, "THIRD", "one"),
    ] {
        let request = write_with(variables).unwrap();
        let wanted = [
            format!("Credential={key}/"),
            format!("/{region}/s3/"),
            "x-amz-checksum-sha256: ".into(),
        ];
        assert!(wanted.iter().all(|part| request.contains(part)), "{request}");
    }
    for (variables, words) in [
        (&[home, ("AWS_PROFILE", "wrok")][..], "no profile \"wrok\""),
        (&[home, ("AWS_PROFILE", "sso")], "export-credentials"),
        (&[], "AWS_EC2_METADATA_DISABLED forbids"),
        (&[home, ("AWS_CA_BUNDLE", "/no/such.pem")], "AWS_CA_BUNDLE: cannot read"),
    ] {
        let said = write_with(variables).unwrap_err();
        assert!(said.contains(words) && !said.contains("hunter2"), "{said}");
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_private_authority_is_trusted_only_with_its_bundle() {
    let folder = tempfile::tempdir().unwrap();
    let openssl = |words: &str| {
        let mut command = Command::new("openssl");
        command
            .args(words.split(' '))
            .current_dir(folder.path())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
    };
    let make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj";
    let leaf = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    for words in [
        format!("{make} /CN=ca -keyout ca.key -out ca.pem"),
        format!("{make} /CN=s3 -keyout s3.key -out s3.pem {leaf}"),
    ] {
        assert!(openssl(&words).status().unwrap().success());
    }
    std::fs::create_dir(folder.path().join("bucket")).unwrap();
    let answer = "HTTP/1.0 403 X\r\ncontent-length: 17\r\n\r\n<Code>Mine</Code>";
    std::fs::write(folder.path().join("bucket/name"), answer).unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut server =
        openssl(&format!("s_server -HTTP -cert s3.pem -key s3.key -accept 127.0.0.1:{port}"))
            .spawn()
            .unwrap();
    eventually("the server", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let (endpoint, bundle) = (format!("https://127.0.0.1:{port}"), folder.path().join("ca.pem"));
    let said = ["", bundle.to_str().unwrap()].map(|bundle| {
        let store = try_store(
            "s3://bucket",
            port,
            &[("AWS_ENDPOINT_URL", &endpoint), ("AWS_CA_BUNDLE", bundle)],
        );
        store.unwrap().has("name").unwrap_err().to_string()
    });
    server.kill().and_then(|()| server.wait()).unwrap();
    assert!(said[0].contains("TLS with") && said[1].contains("Mine"), "{said:?}");
}

#[test]
fn a_silent_server_is_given_up_on() {
    let port = listen(|mut client| io::copy(&mut client, &mut io::sink()).map(drop));
    assert_eq!(store("s3://bucket/app", port).list().unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn the_endpoint_for_s3_alone_comes_first_and_https_stays_https() {
    let (general, own) = (scripted(&[(403, "General")]), scripted(&[(403, "Own")]));
    let endpoint = format!("http://127.0.0.1:{own}/\r");
    let store = try_store("s3://bucket", general, &[("AWS_ENDPOINT_URL_S3", &endpoint)]).unwrap();
    assert!(store.list().unwrap_err().to_string().contains("Own"));

    let plain = listen(|mut client| {
        client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")?;
        io::copy(&mut client, &mut io::sink()).map(drop)
    });
    let endpoint = format!("https://127.0.0.1:{plain}");
    let store = try_store("s3://bucket", general, &[("AWS_ENDPOINT_URL", &endpoint)]).unwrap();
    let error = store.list().unwrap_err();
    assert!(error.to_string().contains("TLS with 127.0.0.1"), "{error:?}");
}

#[test]
fn bad_settings_are_named_but_not_shown() {
    let port = scripted(&[(403, "")]);
    for (name, value) in [
        ("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:9000"),
        ("AWS_REGION", "hunter2 1"),
        ("AWS_SESSION_TOKEN", "hunter2\nx"),
    ] {
        let said = format!("{:?}", try_store("s3://bucket", port, &[(name, value)]).unwrap_err());
        assert!(said.contains(name) && !said.contains("hunter2"), "{said}");
    }
}

#[test]
fn google_is_asked_to_create_only_what_is_new_and_an_emulator_needs_no_token() {
    let heads = Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = heads.clone();
    let port = listen(move |client| {
        let head = String::from_utf8_lossy(&request(&mut BufReader::new(&client))?).into_owned();
        let status = if head.contains("taken") { "412 Precondition Failed" } else { "200 OK" };
        seen.lock().unwrap().push(head);
        write!(
            &client,
            "HTTP/1.1 {status}\r\netag: 1\r\nx-goog-generation: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
        )
    });
    let variables = [("STORAGE_EMULATOR_HOST".to_owned(), format!("http://127.0.0.1:{port}"))];
    let store = Bucket::new(Cloud::Google, "box", "app", variables).unwrap();
    store.create("new", &vec![1]).unwrap();
    assert_eq!(store.create("taken", &vec![1]).unwrap_err().kind(), ErrorKind::AlreadyExists);
    let heads = heads.lock().unwrap();
    assert!(
        heads.iter().all(|head| head.starts_with("PUT /box/app")
            && head.contains("x-goog-if-generation-match: 0")),
        "{heads:?}"
    );
}
