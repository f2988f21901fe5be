//! A time server on a virtual machine's second network card. QEMU forwards no UDP out of a
//! restricted network, so this one takes the card's Ethernet frames from a socket.

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// How far its clock is ahead of the machine's own.
pub const AHEAD: Duration = Duration::from_hours(24);
pub const CARD: &str = "52:54:00:00:01:02";
/// For that card. The neighbour saves us from answering ARP.
pub const NETWORK: &str = "[Match]\nMACAddress=52:54:00:00:01:02\n\
    [Network]\nAddress=192.0.2.2/24\nNTP=192.0.2.1\n\
    [Neighbor]\nAddress=192.0.2.1\nLinkLayerAddress=52:54:00:00:01:01\n";

const IP: usize = 14;
const UDP: usize = IP + 20;
const NTP: usize = UDP + 8;
const SECONDS_FROM_1900_TO_1970: u64 = 2_208_988_800;

/// Answers the frames that arrive at `own`, and sends the replies to `card`.
pub(super) fn serve(own: &Path, card: &Path) {
    let (socket, card) = (UnixDatagram::bind(own).unwrap(), card.to_owned());
    thread::spawn(move || {
        let mut frame = [0; NTP + 48];
        while let Ok(length) = socket.recv(&mut frame) {
            let is_ipv4_udp = frame[12..IP] == [8, 0] && frame[IP + 9] == 17;
            if length == frame.len() && is_ipv4_udp && frame[UDP + 2..UDP + 4] == [0, 123] {
                turn_round(&mut frame);
                answer(&mut frame[NTP..]);
                let _ = socket.send_to(&frame, &card);
            }
        }
    });
}

/// Swaps source and destination, which leaves IP's checksum as it is. UDP's is optional.
fn turn_round(frame: &mut [u8]) {
    for (start, size) in [(0, 6), (IP + 12, 4), (UDP, 2)] {
        frame[start..start + 2 * size].rotate_left(size);
    }
    frame[UDP + 6..NTP].fill(0);
}

fn answer(packet: &mut [u8]) {
    let now = (SystemTime::now() + AHEAD).duration_since(UNIX_EPOCH).unwrap();
    let now = ((now.as_secs() + SECONDS_FROM_1900_TO_1970) << 32).to_be_bytes();
    // Version 4, a server, stratum 1.
    packet[..2].copy_from_slice(&[4 << 3 | 4, 1]);
    // The client's own time comes back as the origin.
    packet.copy_within(40..48, 24);
    for field in [16, 32, 40] {
        packet[field..field + 8].copy_from_slice(&now);
    }
}
