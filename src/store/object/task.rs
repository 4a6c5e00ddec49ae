//! A request that runs on the async runtime while a blocking thread waits for it.

use std::io::{self, ErrorKind};

use crossbeam_channel::Receiver;
use object_store::Error;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

/// Unlike `Handle::block_on`, this gives an error instead of a panic if the runtime shuts down.
pub(super) struct Task<T> {
    answer: Receiver<Result<T, Error>>,
    handle: AbortHandle,
    description: String,
}

impl<T: Send + 'static> Task<T> {
    pub fn spawn(
        runtime: &Handle,
        action: &str,
        path: &str,
        request: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Self {
        let (sender, answer) = crossbeam_channel::bounded(1);
        let task = runtime.spawn(async move { drop(sender.send(request.await)) });
        Self {
            answer,
            handle: task.abort_handle(),
            description: format!("cannot {action} {path}"),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.handle.is_finished()
    }

    pub fn wait(self) -> io::Result<T> {
        let (kind, cause) = match self.answer.recv() {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => (kind_of(&error), error.to_string()),
            Err(_) => (ErrorKind::Other, "the request was cancelled".to_owned()),
        };
        let message = format!("{}: {cause}", self.description);
        Err(io::Error::new(kind, message))
    }

    pub fn cancel(self) {
        self.handle.abort();
        let _ = self.answer.recv();
    }
}

fn kind_of(error: &Error) -> ErrorKind {
    // Listings report every status as a generic error, and so do unknown conditional headers.
    let has_status = |status| error.to_string().contains(status);
    match error {
        Error::NotFound { .. } => ErrorKind::NotFound,
        Error::AlreadyExists { .. } => ErrorKind::AlreadyExists,
        Error::PermissionDenied { .. } => ErrorKind::PermissionDenied,
        Error::NotImplemented { .. } | Error::NotSupported { .. } => ErrorKind::Unsupported,
        _ if has_status("status code: 403 Forbidden") => ErrorKind::PermissionDenied,
        _ if has_status("status code: 501 Not Implemented") => ErrorKind::Unsupported,
        _ => ErrorKind::Other,
    }
}
